// Runs a microVM with Firecracker's own SDK, a step at a time, for tests/tests/clients.
//
//	go-sdk-client FOLDER BOOT_ARGS MMDS_ADDRESS
//
// It reads steps from the socket FOLDER/steps, one a line, and answers each with a line.
// The SDK finds the monitor by itself, as `firecracker` on the path.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/vsock"
)

const (
	shellPort = 1
	jailUser  = 1234
	patience  = 10 * time.Minute
)

type client struct {
	folder, bootArgs string
	mmds             net.IP
	machine          *sdk.Machine
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: go-sdk-client FOLDER BOOT_ARGS MMDS_ADDRESS")
	}
	c := client{folder: os.Args[1], bootArgs: os.Args[2], mmds: net.ParseIP(os.Args[3])}
	if c.mmds == nil {
		log.Fatalf("%q is not an address", os.Args[3])
	}
	steps, err := net.Dial("unix", c.path("steps"))
	if err != nil {
		log.Fatal(err)
	}
	for lines := bufio.NewScanner(steps); lines.Scan(); {
		step, argument, _ := strings.Cut(lines.Text(), " ")
		answer, err := c.take(context.Background(), step, argument)
		if err != nil {
			log.Fatalf("%s: %v", step, err)
		}
		fmt.Fprintln(steps, answer)
	}
}

func (c *client) path(name string) string {
	return filepath.Join(c.folder, name)
}

func (c *client) take(ctx context.Context, step, argument string) (string, error) {
	switch step {
	case "boot":
		return "", c.start(ctx, c.newGuest())
	case "boot-jailed":
		return "", c.start(ctx, c.jailedGuest(argument))
	case "pid":
		pid, err := c.machine.PID()
		return fmt.Sprint(pid), err
	case "restore":
		return "", c.start(ctx, c.common(), sdk.WithSnapshot(c.path("memory"), c.path("state"), resume))
	case "metadata":
		return "", c.machine.SetMetadata(ctx, json.RawMessage(argument))
	case "state":
		info, err := c.machine.DescribeInstanceInfo(ctx)
		return sdk.StringValue(info.State), err
	case "shell":
		return c.shell(argument)
	case "pause":
		return "", c.machine.PauseVM(ctx)
	case "resume":
		return "", c.machine.ResumeVM(ctx)
	case "snapshot":
		return "", c.machine.CreateSnapshot(ctx, c.path("memory"), c.path("state"))
	case "stop":
		return "", c.stop(ctx)
	case "shutdown":
		if err := c.machine.Shutdown(ctx); err != nil {
			return "", err
		}
		// This is an error unless the monitor's status is 0.
		return "", c.machine.Wait(ctx)
	}
	return "", errors.New("unknown step")
}

func resume(snapshot *sdk.SnapshotConfig) {
	snapshot.ResumeVM = true
}

func (c *client) common() sdk.Config {
	return sdk.Config{
		SocketPath:  c.path("api"),
		LogPath:     c.path("log"),
		LogLevel:    "Info",
		MetricsPath: c.path("metrics"),
	}
}

func (c *client) newGuest() sdk.Config {
	config := c.common()
	config.KernelImagePath = "kernel"
	config.InitrdPath = "initrd"
	config.KernelArgs = c.bootArgs
	config.MachineCfg = models.MachineConfiguration{
		VcpuCount:  sdk.Int64(2),
		MemSizeMib: sdk.Int64(128),
		Smt:        sdk.Bool(false),
	}
	config.Drives = []models.Drive{{
		DriveID:      sdk.String("disk"),
		PathOnHost:   sdk.String("disk"),
		IsRootDevice: sdk.Bool(false),
		IsReadOnly:   sdk.Bool(false),
	}}
	config.NetworkInterfaces = sdk.NetworkInterfaces{{
		StaticConfiguration: &sdk.StaticNetworkConfiguration{HostDevName: "tap0"},
		AllowMMDS:           true,
	}}
	config.MmdsAddress = c.mmds
	config.VsockDevices = []sdk.VsockDevice{{ID: "vsock", Path: c.path("vsock"), CID: 3}}
	return config
}

// The SDK links the files into the jail, so they are in the folder too. Other paths are the jail's.
func (c *client) jailedGuest(jailer string) sdk.Config {
	config := c.newGuest()
	config.SocketPath, config.LogPath, config.MetricsPath = "api", "", ""
	config.KernelImagePath, config.InitrdPath = c.path("kernel"), c.path("initrd")
	config.Drives[0].PathOnHost = sdk.String(c.path("disk"))
	config.VsockDevices[0].Path = "vsock"
	config.Seccomp.Enabled = true
	config.JailerCfg = &sdk.JailerConfig{
		ID:             "tenant",
		UID:            sdk.Int(jailUser),
		GID:            sdk.Int(jailUser),
		NumaNode:       sdk.Int(0),
		ExecFile:       "firecracker",
		JailerBinary:   jailer,
		ChrootBaseDir:  c.folder,
		ChrootStrategy: sdk.NewNaiveChrootStrategy(config.KernelImagePath),
		CgroupVersion:  "2",
	}
	return config
}

func (c *client) start(ctx context.Context, config sdk.Config, options ...sdk.Opt) (err error) {
	if c.machine, err = sdk.NewMachine(ctx, config, options...); err != nil {
		return err
	}
	return c.machine.Start(ctx)
}

func (c *client) stop(ctx context.Context) error {
	if err := c.machine.StopVMM(); err != nil {
		return err
	}
	// The error is the signal that it was just sent.
	_ = c.machine.Wait(ctx)
	// A killed monitor leaves its socket behind, and the SDK does not remove this one.
	return os.RemoveAll(c.path("vsock"))
}

// Runs a command in the guest through the SDK's dialer, and gives the words of the answer.
func (c *client) shell(command string) (string, error) {
	guest, err := vsock.Dial(c.path("vsock"), shellPort, vsock.WithRetryTimeout(patience))
	if err != nil {
		return "", err
	}
	defer guest.Close()
	if _, err := io.WriteString(guest, command+"\x00"); err != nil {
		return "", err
	}
	answer, err := io.ReadAll(guest)
	return strings.Join(strings.Fields(string(answer)), " "), err
}
