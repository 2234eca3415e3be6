"""One agent, from joining its job to leaving it. `agent` is the main loop: start there."""
