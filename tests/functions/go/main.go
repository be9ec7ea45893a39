// A function on AWS's own runtime library, which does what its event says, for tests/tests/serve.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/aws/aws-lambda-go/lambda"
	"github.com/aws/aws-lambda-go/lambdacontext"
)

type event struct {
	Print   string
	Times   int
	SleepMs int
	Do      string
	On      string
	Size    int
}

type result struct {
	// Differs from one sandbox to the next.
	Process string
	Request string
	Arn     string
	LeftMs  int64
	Custom  map[string]string
	Text    string
}

var (
	process string
	hoard   [][]byte
)

func main() {
	id := make([]byte, 8)
	if _, err := rand.Read(id); err != nil || os.Getenv("FAIL_AT_START") != "" {
		fmt.Println("this function cannot start")
		os.Exit(7)
	}
	process = hex.EncodeToString(id)
	lambda.Start(func(ctx context.Context, e event) (any, error) {
		if e.Do == "stream" {
			return stream(e), nil
		}
		return handle(ctx, e)
	})
}

func handle(ctx context.Context, e event) (result, error) {
	call, _ := lambdacontext.FromContext(ctx)
	deadline, _ := ctx.Deadline()
	answer := result{process, call.AwsRequestID, call.InvokedFunctionArn, time.Until(deadline).Milliseconds(), call.ClientContext.Custom, ""}
	if e.Print != "" {
		fmt.Print(strings.Repeat(e.Print+"\n", e.Times+1))
	}
	time.Sleep(time.Duration(e.SleepMs) * time.Millisecond)
	var err error
	answer.Text, err = act(e)
	return answer, err
}

func act(e event) (string, error) {
	switch e.Do {
	case "fail":
		return "", errors.New("as asked")
	case "panic":
		panic("as asked")
	case "exit":
		os.Exit(e.Size)
	case "hoard":
		for {
			hoard = append(hoard, []byte(strings.Repeat("x", 4<<20)))
		}
	case "starve":
		return "", starve()
	case "scan":
		return "", scan(e.On, time.Duration(e.Size)*time.Second)
	case "spin":
		go func() {
			for {
			}
		}()
	case "trace":
		return os.Getenv("_X_AMZN_TRACE_ID"), nil
	case "store":
		return store(e.Size)
	case "touch":
		return touch(e.Size)
	case "fill":
		return strings.Repeat("x", e.Size), nil
	case "read":
		text, err := os.ReadFile(e.On)
		return string(text), err
	case "write":
		return "", os.WriteFile(e.On, []byte("written"), 0o600)
	case "folder":
		return os.Getwd()
	case "dmesg":
		_, err := syscall.Klogctl(3, make([]byte, 4096))
		return "", err
	case "dial":
		peer, err := net.Dial("tcp", e.On)
		if err != nil {
			return "", err
		}
		text, err := io.ReadAll(peer)
		return string(text), err
	}
	return e.On, nil
}
