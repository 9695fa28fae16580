"""The public operations and their torch custom ops."""
