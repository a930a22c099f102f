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
INSERT INTO "jobs" VALUES('video_066414242f421d2ef791f5b63ca1727684be3d6c9c3782','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 32, "height": 32, "num_frames": 5, "fps": 16, "num_inference_steps": 2, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.79888752946437287328e+09,NULL,NULL,0,0,1.79888752984885478018e+09,'null','{"seconds": {"text": 0.03208960499978275, "denoise": 0.06050255799982551, "decode": 0.19840443999964918, "encode": 0.07483487500030606}, "peak_memory_bytes": 491618304, "expert_loads": []}',NULL,0);
INSERT INTO "jobs" VALUES('video_0664142435c0d6cbae6dd057dd540aed77190c5dce9413','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 64, "height": 64, "num_frames": 81, "fps": 16, "num_inference_steps": 150, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.79888752989002680777e+09,NULL,NULL,0,0,1.79888752989625573162e+09,'{"code": "cancelled", "message": "the job was cancelled"}','null',NULL,0);
INSERT INTO "jobs" VALUES('video_0664142435f826c5ec2dba4cd7bd7b05d38c71a86a86a2','demo','8fcf66a53b6556b89f5b63ec3c9ea35381192ed4','float32','{"negative_prompt": "", "width": 64, "height": 64, "num_frames": 81, "fps": 16, "num_inference_steps": 150, "guidance_scale": 2.0, "guidance_scale_2": null, "flow_shift": 5.0, "sampler": "unipc", "seed": 0, "expert_budget": 1.0, "preset": "exact", "truncate_prompt": false, "prompt": "a red circle moving left"}',1.79888752990418219566e+09,NULL,NULL,0,0,NULL,'null','null',NULL,0);
CREATE INDEX ix_jobs_webhook_due ON jobs (webhook_due);
CREATE INDEX ix_jobs_finished_at ON jobs (finished_at);
COMMIT;
