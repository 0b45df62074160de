"""Runs an application on simulated channels."""
