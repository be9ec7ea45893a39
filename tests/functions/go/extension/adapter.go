package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const webAddress = "127.0.0.1:8080"

// Works as the Lambda Web Adapter does: it registers for no events, waits for the web server,
// and is then the Runtime API's client, which streams each of the server's responses.
func adapter() {
	register()
	go next()
	for {
		if connection, err := net.Dial("tcp", webAddress); err == nil {
			connection.Close()
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	for {
		header, body := call("GET", "2018-06-01/runtime/invocation/next", nil)
		response := must(http.Post("http://"+webAddress, "application/json", bytes.NewReader(body)))
		call("POST", "2018-06-01/runtime/invocation/"+header.Get("Lambda-Runtime-Aws-Request-Id")+"/response",
			response.Body, "Lambda-Runtime-Function-Response-Mode", "streaming")
	}
}

// A web server that knows nothing of Lambda.
func web() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)
	go http.Serve(must(net.Listen("tcp", webAddress)), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"process": %d, "got": %s}`, os.Getpid(), must(io.ReadAll(r.Body)))
	}))
	fmt.Println("web:", <-signals)
	os.Exit(0)
}
