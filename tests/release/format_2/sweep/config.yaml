# Repeat this sweep with: gamrl sweep --config THIS_FILE --out ANOTHER_FOLDER
task: motif
automata: true
network: lstm
policy: auto
preset: smoke
motif:
- '1011'
length: 8
energy: gam
feature:
- m
- d0
- d1
- d2
- d3
p_zero: 0.5
motif_share: 1.0
estimator: snis
prior_schedule: auto
sizes:
- 50
algorithms:
- dpg_off
num_samples: 2
sampler: tpe
search: []
fix: []
search_seed: 0
search_batch: 4
tuning_seeds: 1
eval_seeds: 1
finalists: 0
finalist_seeds: 2
eval_default: false
