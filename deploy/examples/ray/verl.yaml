# GRPO with verl on four nodes of eight NPUs. The image has CANN, torch_npu, vllm-ascend, verl, the model and the data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: grpo
  annotations:
    a5-operator.io/ray-gang: cluster # All four workers start, or none.
    a5-operator.io/repair: "true"
spec:
  entrypoint: >-
    python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo
    trainer.device=npu trainer.nnodes=4 trainer.n_gpus_per_node=8 trainer.logger=console
    data.train_files=/data/train.parquet data.val_files=/data/test.parquet
    actor_rollout_ref.model.path=/models/policy actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4
  backoffLimit: 3 # verl's driver ends when it loses a worker.
  shutdownAfterJobFinishes: true # Otherwise the cluster keeps its NPUs.
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: example.com/verl:latest
    workerGroupSpecs:
      - groupName: npu
        rayStartParams: {}
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        template:
          metadata:
            labels:
              a5-operator.io/managed: "true"
          spec:
            containers:
              - name: ray
                image: example.com/verl:latest
                resources:
                  limits:
                    huawei.com/npu: 8
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}
