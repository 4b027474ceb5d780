# yaml-language-server: $schema=job.schema.json
# Run this on a login node. It submits eight batch jobs with one GPU worker each, and ends them when it is done.
input: /scratch/project/raw.ome.zarr
steps:
  - gaussian: {sigma: {z: 1um, y: 0.4um, x: 0.4um}}
output: {path: /scratch/project/smooth.ome.zarr, dtype: uint16, pyramid: auto}
run:
  device: cuda
  cluster:
    kind: slurm  # or pbs, lsf, sge
    jobs: 8
    cores: 16
    memory: 64GB
    walltime: "04:00:00"
    queue: gpu
    interface: ib0
    directives: [--gres=gpu:1]
