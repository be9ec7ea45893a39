package main

import (
	"errors"
	"io"
	"strings"
	"time"
)

// A reader that is no JSON value, which AWS's library therefore sends as it comes.
type response struct{ io.Reader }

func (response) MarshalJSON() ([]byte, error) { return nil, errors.New("it is a stream") }

// Gives "first\n", and after SleepMs also Size bytes and "last\n". If On is set, that is an error in place of the last line.
func stream(e event) io.Reader {
	reader, writer := io.Pipe()
	go func() {
		io.WriteString(writer, "first\n")
		time.Sleep(time.Duration(e.SleepMs) * time.Millisecond)
		block := []byte(strings.Repeat("x", 64<<10))
		for left := e.Size; left > 0; left -= len(block) {
			if left < len(block) {
				block = block[:left]
			}
			writer.Write(block)
		}
		if e.On != "" {
			writer.CloseWithError(errors.New(e.On))
			return
		}
		io.WriteString(writer, "last\n")
		writer.Close()
	}()
	return response{reader}
}
