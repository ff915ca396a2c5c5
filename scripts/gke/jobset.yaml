# Trains llama3_8b on one v6e-64 slice, and resumes after every preemption. docs/hardware.md says what to fill in.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: megattn
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool  # a node pool is a slice
spec:
  failurePolicy:
    maxRestarts: 5
    restartStrategy: BlockingRecreate  # the old trainers let go of the chips and the bucket before new ones start
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1  # must equal mesh.slices
      template:
        spec:
          completionMode: Indexed
          parallelism: 16  # the hosts of a slice, which have four chips each
          completions: 16
          backoffLimit: 0  # one host cannot restart alone
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions:
                  - {type: DisruptionTarget, status: "True"}
              - action: FailJob  # every host saves and exits with 143 when any host gets SIGTERM
                onExitCodes: {containerName: trainer, operator: In, values: [143]}
          template:
            spec:
              restartPolicy: Never
              hostNetwork: true
              dnsPolicy: ClusterFirstWithHostNet
              terminationGracePeriodSeconds: 600
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 8x8
              containers:
                - name: trainer
                  image: ${IMAGE}
                  args:
                    - train
                    - llama3_8b
                    - mesh.slices=1
                    - data.path=gs://${BUCKET}/data  # texts; Megatron's .bin and .idx would need a mounted disk
                    - data.tokenizer=meta-llama/Meta-Llama-3-8B
                    - data.separator=null
                    - data.cache_dir=gs://${BUCKET}/tokens
                    - train.checkpoint_dir=gs://${BUCKET}/llama3_8b
                  env:
                    - {name: MEGATTN_CACHE, value: /cache}
                    - name: HF_TOKEN  # Llama's tokenizer is gated
                      valueFrom:
                        secretKeyRef: {name: hugging-face, key: token, optional: true}
                    - name: WANDB_API_KEY  # for train.wandb_project
                      valueFrom:
                        secretKeyRef: {name: wandb, key: key, optional: true}
                  ports:
                    - {containerPort: 8471, protocol: TCP}  # libtpu, within a slice
                    - {containerPort: 8080, protocol: TCP}  # libtpu, between slices
                    - {containerPort: 12355, protocol: TCP}  # the hosts' rendezvous
                  securityContext:
                    privileged: true
                  resources:
                    limits:
                      google.com/tpu: "4"
                  volumeMounts:
                    - {name: cache, mountPath: /cache}
              volumes:
                - name: cache  # the self-check's verdicts outlive a restart on the same node
                  hostPath: {path: /var/lib/megattn, type: DirectoryOrCreate}
