// Extensions for tests/tests/serve, and a web server to go behind one. The file's name chooses which.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

var (
	name       = filepath.Base(os.Args[0])
	identifier string
)

type event struct {
	EventType          string
	RequestId          string
	InvokedFunctionArn string
	ShutdownReason     string
	Tracing            struct{ Value string }
}

func main() {
	switch name {
	case "agent":
		agent()
	case "adapter":
		adapter()
	case "web":
		web()
	case "crasher":
		register("INVOKE")
		next()
		fmt.Println("crasher: as asked")
		os.Exit(3)
	case "refuser":
		register()
		call("POST", "2020-01-01/extension/init/error", strings.NewReader(`{"errorMessage": "as asked"}`),
			"Lambda-Extension-Function-Error-Type", "Extension.Refused")
	}
	os.Exit(1)
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		fmt.Println(name+":", err)
		os.Exit(1)
	}
}

// Asks one of Lambda's APIs. The headers are names and values in turn.
func call(method, route string, body io.Reader, headers ...string) (http.Header, []byte) {
	request := must(http.NewRequest(method, "http://"+os.Getenv("AWS_LAMBDA_RUNTIME_API")+"/"+route, body))
	request.Header.Set("Lambda-Extension-Identifier", identifier)
	for ; len(headers) > 0; headers = headers[2:] {
		request.Header.Set(headers[0], headers[1])
	}
	response := must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	text := must(io.ReadAll(response.Body))
	if response.StatusCode/100 != 2 {
		check(fmt.Errorf("%s: %s %s", route, response.Status, text))
	}
	return response.Header, text
}

func register(events ...string) {
	body := must(json.Marshal(map[string]any{"events": events}))
	header, _ := call("POST", "2020-01-01/extension/register", strings.NewReader(string(body)), "Lambda-Extension-Name", name)
	identifier = header.Get("Lambda-Extension-Identifier")
}

func next() (e event) {
	_, text := call("GET", "2020-01-01/extension/event/next", nil)
	check(json.Unmarshal(text, &e))
	return e
}
