package main

import (
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Takes memory until little is left for files, and then only reads its own program, for ever.
// Linux finds something to free each time, so it does not kill.
func starve() error {
	for {
		if err := readThrough("/proc/self/exe"); err != nil {
			return err
		}
		spare, err := cachedBytes()
		if err != nil {
			return err
		}
		if spare -= 2 << 20; spare > 0 {
			flags := syscall.MAP_PRIVATE | syscall.MAP_ANONYMOUS | syscall.MAP_POPULATE
			if _, err := syscall.Mmap(-1, 0, spare/2, syscall.PROT_WRITE, flags); err != nil {
				return err
			}
		}
	}
}

// Takes memory, keeps it, and says how many bytes that was.
func touch(mib int) (string, error) {
	block := make([]byte, mib<<20)
	for at := 0; at < len(block); at += os.Getpagesize() {
		block[at] = 1
	}
	hoard = append(hoard, block)
	return strconv.Itoa(len(block)), nil
}

// Writes /tmp/stored afresh, all the way to its disk, and says how many bytes that was.
func store(mib int) (string, error) {
	file, err := os.Create("/tmp/stored")
	if err != nil {
		return "", err
	}
	defer file.Close()
	block := strings.Repeat("x", 1<<20)
	for i := 0; i < mib; i++ {
		if _, err := file.WriteString(block); err != nil {
			return "", err
		}
	}
	return strconv.Itoa(mib << 20), file.Sync()
}

// Reads a file once, and then over and over for a while.
func scan(path string, while time.Duration) error {
	err := readThrough(path)
	for start := time.Now(); err == nil && time.Since(start) < while; {
		err = readThrough(path)
	}
	return err
}

func readThrough(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(io.Discard, file)
	return err
}

func cachedBytes() (int, error) {
	text, err := os.ReadFile("/proc/vmstat")
	pages := 0
	for _, line := range strings.Split(string(text), "\n") {
		if name, value, _ := strings.Cut(line, " "); name == "nr_active_file" || name == "nr_inactive_file" {
			count, _ := strconv.Atoi(value)
			pages += count
		}
	}
	return pages * os.Getpagesize(), err
}
