"""The method: contenders warmed up and interleaved in one run, and the median of each."""

import statistics
import time

import torch


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(function):
    """A contender that is timed from outside."""

    def run():
        start = now()
        function()
        return {"total": now() - start}

    return run


def race(contenders, repeats, warm_ups=None):
    """Each contender returns seconds by stage. Gives {contender: {stage: median seconds}}."""
    for warm_up in (warm_ups or contenders).values():
        warm_up()
    laps = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {
        name: {stage: statistics.median(lap[name][stage] for lap in laps) for stage in laps[0][name]}
        for name in contenders
    }


def row(work, ours, baselines, **notes):
    """One line of results, against the fastest of the baselines {name: seconds}."""
    best = min(baselines, key=baselines.get)
    return {"work": work, "seconds": ours, "baseline": best, "speedup": baselines[best] / ours, **notes} | {
        "baseline_seconds": baselines
    }
