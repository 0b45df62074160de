"""`property_test`: a state machine that drives an application's bot in a sandbox, and shrinks its failures."""
