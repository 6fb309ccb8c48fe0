// Runs a shell's command that makes /dev/shm/small, then reads that file and adds to it.
package main

import "os"

func must[T any](value T, failure error) T {
	if failure != nil {
		panic(failure)
	}
	return value
}

func main() {
	shell := must(os.StartProcess("/bin/sh", []string{"sh", "-ec", os.Args[1]}, &os.ProcAttr{}))
	must(shell.Wait())
	must(os.Stdout.Write(must(os.ReadFile("/dev/shm/small"))))
	file := must(os.OpenFile("/dev/shm/small", os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600))
	must(file.WriteString("more\n"))
}
