// A store of signed objects. An object's name is its owner's Ed25519 public key, and only a later
// version that the key has signed replaces it. The signature shows a reader that a value is the
// owner's; the replicas' vote shows that it is the latest.
package main

import (
	"crypto/ed25519"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/aws/aws-lambda-go/lambda"
)

// The key and the signature are in hex. What is signed is the version in decimal, a colon, and the value.
type object struct {
	Key       string `json:"key"`
	Version   uint64 `json:"version"`
	Value     string `json:"value"`
	Signature string `json:"signature"`
}

// An event with only a key reads the object, and one with a signature writes it.
func handle(given object) (*object, error) {
	key, err := hex.DecodeString(given.Key)
	if err != nil || len(key) != ed25519.PublicKeySize {
		return nil, errors.New("key must be 64 hex digits")
	}
	path := "/state/" + hex.EncodeToString(key)
	stored, err := read(path)
	if err != nil || given.Signature == "" {
		return stored, err
	}
	signature, _ := hex.DecodeString(given.Signature)
	if !ed25519.Verify(key, []byte(fmt.Sprintf("%d:%s", given.Version, given.Value)), signature) {
		return nil, errors.New("the signature is not this key's")
	}
	if stored != nil && stored.Version >= given.Version {
		return nil, fmt.Errorf("version %d is stored already", stored.Version)
	}
	return &given, write(path, given)
}

func read(path string) (*object, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var stored object
	return &stored, json.Unmarshal(text, &stored)
}

// An error is an answer like any other, so a write that does not fit must leave the old version.
func write(path string, given object) error {
	text, _ := json.Marshal(given)
	defer os.Remove("/state/draft")
	if err := os.WriteFile("/state/draft", text, 0o644); err != nil {
		return err
	}
	return os.Rename("/state/draft", path)
}

func main() {
	lambda.Start(handle)
}
