"""Shares work among workers, under leases."""
