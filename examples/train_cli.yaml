seed_everything: 0
model:
  lr: 1e-6
trainer:
  max_epochs: 20
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_lrsched.LRRangeTestCallback
      init_args:
        apply: true
    - class_path: lightning_lrsched.LRScheduleCallback
      init_args:
        schedule: cosine
        warmup: 5%
        end: 0.01
