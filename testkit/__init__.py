"""Tools for testing bots, adapters and the engine itself."""

# pytest imports this package in every project that has sendledger installed, so its imports are lazy.
lazy from .machines.bot.runner import property_test
lazy from .recordings.run import replay
lazy from .sandbox.crash_points import crash_test
lazy from .sandbox.loader import load_bot
lazy from .sandbox.sandbox import Sandbox

__all__ = ["Sandbox", "crash_test", "load_bot", "property_test", "replay"]
