"""The demo: a bot is killed twice with SIGKILL while it answers, and its answer still appears once."""
