"""`sendledger chat`: a conversation with a bot in the terminal."""
