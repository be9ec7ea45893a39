// A replicated counter with a back door, for tests/tests/serve/replicas. The door opens only to a secret
// of this boot, as an exploit works only on one layout.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/aws/aws-lambda-go/lambda"
	"github.com/aws/aws-lambda-go/lambdacontext"
)

type event struct {
	Add  int
	Do   string
	Size int
	// What an intruder does where Secrets has this boot's, and elsewhere.
	Secrets   string
	Hit, Miss string
}

type result struct {
	Count   int
	Version string
	Text    string
}

var (
	secret string
	// What an intruder has left in memory.
	implant string
	// If it is above 0, the calls until a crash.
	fuse int
)

func main() {
	if os.Getenv("FAIL_AT_START") != "" {
		os.Exit(7)
	}
	secret = random()
	fmt.Println("secret", secret)
	lambda.Start(handle)
}

func random() string {
	bytes := make([]byte, 8)
	if _, err := rand.Read(bytes); err != nil {
		panic(err)
	}
	return hex.EncodeToString(bytes)
}

func handle(ctx context.Context, e event) (result, error) {
	// In a replay too, its deadline must lie ahead.
	if ctx.Err() != nil {
		return result{}, ctx.Err()
	}
	if fuse--; fuse == 0 {
		os.Exit(5)
	}
	text, _ := os.ReadFile("/state/count")
	count, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	if count += e.Add; e.Add != 0 {
		if err := os.WriteFile("/state/count", []byte(strconv.Itoa(count)), 0o644); err != nil {
			return result{}, err
		}
	}
	if strings.Contains(e.Secrets, secret) {
		e.Do = e.Hit
	} else if e.Secrets != "" {
		e.Do = e.Miss
	}
	answer, err := act(ctx, e)
	if implant == "lie" {
		count = 666
	}
	return result{count, os.Getenv("VERSION"), answer}, err
}

func act(ctx context.Context, e event) (string, error) {
	switch e.Do {
	case "lie", "lurk":
		implant = e.Do
	case "look":
		fmt.Println("implant", implant)
	case "forge":
		return "", os.WriteFile("/state/forged", []byte("forged"), 0o644)
	case "bloat":
		if err := os.WriteFile("/state/holes", nil, 0o644); err != nil {
			return "", err
		}
		return "", os.Truncate("/state/holes", 1<<40)
	case "flood":
		for {
			fmt.Println(strings.Repeat("x", 1<<16))
		}
	case "stall":
		time.Sleep(time.Hour)
	case "crash":
		os.Exit(3)
	case "doom":
		time.AfterFunc(time.Duration(e.Size)*time.Millisecond, func() { os.Exit(4) })
	case "long fuse":
		fuse = 6
	case "short fuse":
		fuse = 2
	case "nap":
		time.Sleep(time.Duration(e.Size) * time.Millisecond)
	case "holes":
		if err := os.Symlink("holes", "/state/short"); err != nil {
			return "", err
		}
		if err := os.WriteFile("/state/holes", nil, 0o644); err != nil {
			return "", err
		}
		return "", os.Truncate("/state/holes", int64(e.Size))
	case "panic":
		panic("as asked")
	case "fail":
		return "", errors.New("as asked")
	case "dice":
		return random(), nil
	case "scribble":
		if os.Getenv("MENDED") == "" {
			return "", os.WriteFile("/state/scribble", []byte("dice "+random()), 0o644)
		}
	case "pipe":
		return "", syscall.Mkfifo("/state/pipe", 0o644)
	case "fill":
		if err := os.WriteFile("/state/filler", make([]byte, e.Size), 0o600); err != nil {
			return err.Error(), os.Remove("/state/filler")
		}
	case "told":
		call, _ := lambdacontext.FromContext(ctx)
		deadline, _ := ctx.Deadline()
		return fmt.Sprint(call, deadline.UnixMilli(), os.Environ()), nil
	}
	return "", nil
}
