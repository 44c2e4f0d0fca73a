"""The workloads of benchmarks/cpu.py: a module for each library, and in it a function for each workload.

A function returns ``{formulation: step}``. A step runs forward and backward once, and returns the output and the
gradients, in the order of the inputs.
"""
