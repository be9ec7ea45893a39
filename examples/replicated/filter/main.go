// A stateful packet filter that gives verdicts. Hosts in the network INSIDE may open connections, and
// a packet from outside passes only if it belongs to one of those.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"strconv"

	"github.com/aws/aws-lambda-go/lambda"
	"github.com/aws/aws-lambda-go/lambdacontext"
)

const (
	table          = "/state/connections"
	idleMs         = 60_000
	maxConnections = 10_000
)

// The addresses are IP:PORT, and the flag is syn, rst or empty.
type packet struct {
	Protocol string
	From, To netip.AddrPort
	Flag     string
}

type verdict struct {
	Pass   bool   `json:"pass"`
	Reason string `json:"reason"`
}

// When each connection last had a packet. JSON has a map's keys in order, so equal tables are equal files.
type connections map[string]int64

func (open connections) judge(p packet, inside netip.Prefix, now int64) verdict {
	for name, seen := range open {
		if now-seen > idleMs {
			delete(open, name)
		}
	}
	isOutgoing, local, remote := inside.Contains(p.From.Addr()), p.From, p.To
	if !isOutgoing {
		local, remote = remote, local
	}
	name := p.Protocol + " " + local.String() + " " + remote.String()
	_, isKnown := open[name]
	switch {
	case isKnown && p.Flag == "rst":
		delete(open, name)
		return verdict{true, "closed"}
	case isKnown:
		open[name] = now
		return verdict{true, "established"}
	case !isOutgoing || p.Protocol == "tcp" && p.Flag != "syn":
		return verdict{false, "no such connection"}
	case len(open) >= maxConnections:
		return verdict{false, "the table is full"}
	}
	open[name] = now
	return verdict{true, "opened"}
}

func handle(ctx context.Context, p packet) (verdict, error) {
	inside, err := netip.ParsePrefix(os.Getenv("INSIDE"))
	if err != nil {
		return verdict{}, errors.New("set INSIDE to a network, such as 10.0.0.0/8")
	}
	if p.Protocol != "tcp" && p.Protocol != "udp" || !p.From.IsValid() || !p.To.IsValid() {
		return verdict{false, "malformed"}, nil
	}
	// The replicas' own clocks differ a little, and this is the same for all of them.
	call, _ := lambdacontext.FromContext(ctx)
	now, err := strconv.ParseInt(call.ClientContext.Custom["jumpjack-time-ms"], 10, 64)
	if err != nil {
		return verdict{}, errors.New("serve it with tolerate")
	}
	open := connections{}
	text, err := os.ReadFile(table)
	if err == nil {
		err = json.Unmarshal(text, &open)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return verdict{}, err
	}
	result := open.judge(p, inside, now)
	text, _ = json.Marshal(open)
	return result, os.WriteFile(table, text, 0o644)
}

func main() {
	lambda.Start(handle)
}
