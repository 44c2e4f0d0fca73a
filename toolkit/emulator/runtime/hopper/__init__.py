"""Runs and checks asynchronous instructions. It is compiled apart, when a kernel first has one."""
