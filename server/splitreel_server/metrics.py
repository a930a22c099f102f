"""Defines the Prometheus metrics. Every label's values are bounded by the routes, the model or the settings."""

import platform
from collections import defaultdict
from statistics import mean
from typing import Literal, get_args

from prometheus_client import Counter, Gauge, Histogram, Info, disable_created_metrics

import splitreel
from splitreel.stats import Stats

disable_created_metrics()

JobStage = Literal["text", "denoise", "decode", "encode"]  # the engine's stages, and then writing the files
SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600)
FAILURES: tuple[str, ...] = ("nan", "out_of_memory", "worker_lost", "disk_full", "storage_error", "encoding_failed")
FAILURES += ("model_changed", "invalid_request", "damaged", "internal_error")

jobs = Gauge("splitreel_jobs", "Unfinished jobs.", ["status"])
oldest_queued = Gauge("splitreel_oldest_queued_seconds", "The age of the oldest job that waits.")
finished = Counter("splitreel_jobs_finished", "Jobs that ended.", ["outcome", "code"])
queue_seconds = Histogram("splitreel_queue_seconds", "From acceptance to a job's first start.", buckets=SECONDS)
stage_seconds = Histogram("splitreel_stage_seconds", "The stages of completed jobs.", ["stage"], buckets=SECONDS)
step_seconds = Histogram("splitreel_step_seconds", "Denoising steps.", buckets=SECONDS)
expert_tokens = Counter("splitreel_expert_tokens", "Choices that an expert ran, over all layers.", ["group", "expert"])
dropped_choices = Counter("splitreel_dropped_choices", "Choices lost to capacity or the expert budget.", ["group"])
routing_entropy = Gauge("splitreel_routing_entropy", "Of the last completed job, from 0 to 1.", ["layer", "group"])
cache_hits = Counter("splitreel_expert_cache_hits", "Uses of an expert or a dense part that was resident.")
cache_misses = Counter("splitreel_expert_cache_misses", "Uses of an expert or a dense part that was streamed.")
cache_bytes = Counter("splitreel_expert_cache_bytes", "Weights streamed to the device.")
cache_stalls = Counter("splitreel_expert_cache_stalled_seconds", "Time that computation waited for weights.")
ready = Gauge("splitreel_ready", "1 while /ready says yes.")
workers = Gauge("splitreel_workers", "Workers by state.", ["state"])
worker_restarts = Counter("splitreel_worker_restarts", "Workers that died or hung.")
device_memory = Gauge("splitreel_device_memory_bytes", "The peak of the last job completed on a device.", ["device"])
data_free = Gauge("splitreel_data_free_bytes", "Free space in the data folder.")
webhooks = Counter("splitreel_webhooks", "Attempts to deliver a webhook.", ["outcome"])
task_errors = Counter("splitreel_task_errors", "Errors in background tasks, which the log describes.", ["task"])
bad_key_lines = Gauge("splitreel_key_file_bad_lines", "Lines of the key file that are disabled.")
http_requests = Counter("splitreel_http_requests", "Requests answered.", ["method", "route", "status"])
http_seconds = Histogram("splitreel_http_seconds", "Until a response begins.", ["method", "route"], buckets=SECONDS)
Info("splitreel_build", "Versions.").info({"version": splitreel.__version__, "python": platform.python_version()})

# These start at 0, because Prometheus sees no increase in a counter that first appears at 1.
finished.labels("completed", "")
finished.labels("cancelled", "cancelled")
for code in FAILURES:
    finished.labels("failed", code)
for stage in get_args(JobStage):
    stage_seconds.labels(stage)


def observe_video(stats: Stats) -> None:
    for stage, seconds in stats["seconds"].items():
        stage_seconds.labels(stage).observe(seconds)
    cache = stats["cache"]
    cache_hits.inc(cache["hits"])
    cache_misses.inc(cache["misses"])
    cache_bytes.inc(cache["bytes_streamed"])
    cache_stalls.inc(cache["stalled_seconds"])
    entropies = defaultdict(list)  # Wan2.2's two transformers have the same layer numbers
    for load in stats["expert_loads"]:
        entropies[load["layer"], load["group"]].append(load["entropy"])
        dropped_choices.labels(load["group"]).inc(load["dropped"])
        for expert, tokens in enumerate(load["tokens"]):
            expert_tokens.labels(load["group"], expert).inc(tokens)
    for labels, values in entropies.items():
        routing_entropy.labels(*labels).set(mean(values))
