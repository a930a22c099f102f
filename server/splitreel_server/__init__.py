"""Splitreel's command line and HTTP service. Only `generate` and the worker process import torch."""
