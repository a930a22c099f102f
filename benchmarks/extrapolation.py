"""A whole model's time, from the times of two shallow ones.

Dividing one time by its layers would be wrong twice over. The first layer is cheaper than the others, because the
guidance branches share its self-attention, and the embedding, the head and a job's set-up do not grow with depth.
The difference of two depths holds only ordinary layers.
"""


def extrapolate(seconds_by_depth, layers):
    """The seconds at a depth of `layers`, from {depth: seconds} at two depths."""
    (shallow, shallow_seconds), (deep, deep_seconds) = sorted(seconds_by_depth.items())
    layer_seconds = (deep_seconds - shallow_seconds) / (deep - shallow)
    return deep_seconds + (layers - deep) * layer_seconds


def extrapolate_contenders(times, stage, layers):
    """Returns {contender: seconds at `layers`}, from a race's {(contender, depth): {stage: seconds}}."""
    by_contender = {}
    for (name, depth), stages in times.items():
        by_contender.setdefault(name, {})[depth] = stages[stage]
    return {name: extrapolate(seconds, layers) for name, seconds in by_contender.items()}


def extrapolate_jobs(times, timed_steps, layers, steps):
    """Returns each contender's seconds to denoise for `steps`, counting the work that is done once a job only once."""
    timed_jobs = extrapolate_contenders(times, "denoise", layers)
    one_step = extrapolate_contenders(times, "step", layers)
    return {name: timed_jobs[name] + (steps - timed_steps) * one_step[name] for name in timed_jobs}
