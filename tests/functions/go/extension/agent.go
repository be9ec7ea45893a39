package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
)

// A monitoring agent. It prints each event, and each record of the platform and the function.
// Like real ones, it holds a call open until telemetry says that the runtime is done.
func agent() {
	_, hasHandler := os.LookupEnv("_HANDLER")
	status := string(must(os.ReadFile("/proc/self/status")))
	fmt.Printf("agent: user=%d confined=%t function=%s handler=%t\n", os.Getuid(),
		strings.Contains(status, "NoNewPrivs:\t1"), os.Getenv("AWS_LAMBDA_FUNCTION_NAME"), hasHandler)
	register("INVOKE", "SHUTDOWN")
	done := make(chan struct{}, 1)
	go http.Serve(must(net.Listen("tcp", "sandbox.localdomain:4243")), http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var records []struct {
			Type   string
			Record json.RawMessage
		}
		check(json.NewDecoder(r.Body).Decode(&records))
		for _, it := range records {
			fmt.Printf("agent: %s %s\n", it.Type, it.Record)
			if it.Type == "platform.runtimeDone" {
				done <- struct{}{}
			}
		}
	}))
	call("PUT", "2022-07-01/telemetry", strings.NewReader(`{"schemaVersion": "2022-12-13", "types": ["platform", "function"],
		"buffering": {"timeoutMs": 25}, "destination": {"protocol": "HTTP", "URI": "http://sandbox.localdomain:4243"}}`))
	for {
		e := next()
		if e.EventType == "SHUTDOWN" {
			fmt.Println("agent: SHUTDOWN", e.ShutdownReason)
			os.Exit(0)
		}
		fmt.Println("agent: INVOKE", e.RequestId, e.InvokedFunctionArn, e.Tracing.Value)
		<-done
	}
}
