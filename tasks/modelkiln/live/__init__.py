"""Changes the runtime weights of engines that a process has loaded."""
