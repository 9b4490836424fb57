# A run under Kubeflow Trainer 2 that goes on when a node is lost: kubectl apply -f launch/kubeflow/trainjob.yaml
# Set the image and the volume claim in the runtime, and the nodes and arguments in the job below it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: megatrain
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      successPolicy:
        operator: All
        targetReplicatedJobs: [node]
      # Every pod starts anew once torchrun has given up, or the store is lost.
      failurePolicy:
        maxRestarts: 20
      replicatedJobs:
        # torchrun's agents meet in a store, which must outlive any of them.
        - name: rendezvous
          template:
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 1
                  containers:
                    - name: store
                      image: &image REGISTRY/megatrain
                      command:
                        - python
                        - -c
                        - |
                          import signal, torch.distributed as dist
                          store = dist.TCPStore("localhost", 29400, is_master=True, wait_for_workers=False)
                          signal.pause()
                      resources:
                        requests: {cpu: "1", memory: 2Gi}
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # A pod that is lost is replaced, while the others train on. torchrun then takes the new one in.
              backoffLimit: 100
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1]}
              # All ranks end together, so a pod that is still missing then isn't waited for.
              successPolicy:
                rules: [{succeededCount: 1}]
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 630
                  containers:
                    - name: node
                      image: *image
                      command: [bash, launch/kubeflow/node.sh]
                      env:
                        - name: JOB
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                        - name: RENDEZVOUS
                          value: $(JOB)-rendezvous-0-0.$(JOB):29400
                        - name: JOBSET_RESTART_ATTEMPT
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"}
                        - name: POD_IP
                          valueFrom:
                            fieldRef: {fieldPath: status.podIP}
                        # The time for a save after SIGTERM. It must be less than the grace period above.
                        - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
                          value: "600"
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: memory, mountPath: /dev/shm}
                  volumes:
                    - name: shared
                      persistentVolumeClaim: {claimName: megatrain}  # It must be ReadWriteMany.
                    # Snapshots take up to four times a node's share of a checkpoint, within the pod's memory.
                    - name: memory
                      emptyDir: {medium: Memory, sizeLimit: 256Gi}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: pretrain
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: megatrain
  trainer:
    numNodes: 4
    numProcPerNode: 8
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "8"
    env:
      - name: MIN_NODES
        value: "3"
    args:
      - /shared/runs/pretrain
      - launch/pretrain.py
      - --config
      - /shared/run.yaml
      - --checkpoint.snapshot_every
      - "10"
