BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE jobs (
	id TEXT NOT NULL,
	model TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	dtype TEXT,
	request JSON NOT NULL,
	created_at FLOAT NOT NULL,
	idempotency_key TEXT,
	body_digest TEXT,
	tries INTEGER NOT NULL,
	saved_steps INTEGER NOT NULL,
	finished_at FLOAT,
	error JSON,
	stats JSON,
	webhook_due FLOAT,
	webhook_tries INTEGER NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (idempotency_key)
);
INSERT INTO "jobs" VALUES('video_0664147fbd8cc0d8b9774db9a05f4da19b5b84e6a534d1','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 32, "height": 32, "num_frames": 5, "fps": 16, "num_inference_steps": 2, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.79888906551624345783e+09,NULL,NULL,0,0,1.79888906571956801411e+09,'null','{"seconds": {"text": 0.006133861000307661, "denoise": 0.02445354200062866, "decode": 0.10484837400053948, "encode": 0.04784832200039091}, "peak_memory_bytes": 330031104, "planned_peak_bytes": 28700656, "cache": {"hits": 30, "misses": 0, "bytes_streamed": 0, "stalled_seconds": 0.0}, "vae_tiles": 1, "expert_loads": []}',NULL,0);
INSERT INTO "jobs" VALUES('video_0664147fc13f91ccf52c9dcd90b8ed0694ec8d754e77db','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 64, "height": 64, "num_frames": 81, "fps": 16, "num_inference_steps": 150, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.79888906575862264633e+09,NULL,NULL,0,0,1.79888906576464271546e+09,'{"code": "cancelled", "message": "the job was cancelled"}','null',NULL,0);
INSERT INTO "jobs" VALUES('video_0664147fc16e9c3b90b26354be84f0e034956f9a0b091e','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 64, "height": 64, "num_frames": 81, "fps": 16, "num_inference_steps": 150, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.7988890657706649303e+09,NULL,NULL,0,0,NULL,'null','null',NULL,0);
CREATE INDEX ix_jobs_webhook_due ON jobs (webhook_due);
CREATE INDEX ix_jobs_finished_at ON jobs (finished_at);
COMMIT;
