# With no scheduler, each pod names its node.
apiVersion: v1
kind: ConfigMap
metadata: {name: config}
data: {key: old}
---
apiVersion: v1
kind: Secret
metadata: {name: secret}
stringData: {key: hidden}
---
apiVersion: v1
kind: Pod
metadata: {name: server}
spec:
  runtimeClassName: jumpjack
  nodeName: localhost
  securityContext: {runAsUser: 1000, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
  volumes:
    - {name: pages, emptyDir: {}}
    - {name: config, configMap: {name: config}}
    - {name: secret, secret: {secretName: secret, defaultMode: 0440}}
    - {name: node, hostPath: {path: /run/node}}
  initContainers:
    - name: first
      image: IMAGE
      command: [sh, -c, 'echo from the init container >/pages/index.html; echo initialized']
      volumeMounts: [{name: pages, mountPath: /pages}]
    - name: sidecar
      image: IMAGE
      restartPolicy: Always
      command: [sh, -c, 'trap exit TERM; httpd -f -h /pages & wait']
      volumeMounts: [{name: pages, mountPath: /pages, readOnly: true}]
      readinessProbe: {httpGet: {port: 80}, timeoutSeconds: 60, periodSeconds: 20}
  containers:
    - name: main
      image: IMAGE
      volumeMounts:
        - {name: config, mountPath: /config}
        - {name: secret, mountPath: /secret}
        - {name: node, mountPath: /node}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  runtimeClassName: jumpjack
  nodeName: localhost
  containers:
    - name: main
      image: IMAGE
      livenessProbe: {exec: {command: [test, '!', -e, /tmp/unwell]}, timeoutSeconds: 60, periodSeconds: 20, failureThreshold: 1}
---
apiVersion: v1
kind: Pod
metadata: {name: greedy}
spec:
  runtimeClassName: jumpjack
  nodeName: localhost
  restartPolicy: Never
  containers:
    - name: main
      image: IMAGE
      command: [dd, if=/dev/zero, of=/dev/null, bs=40M]
      resources: {limits: {memory: 20Mi}}
---
apiVersion: v1
kind: Pod
metadata: {name: on-host}
spec:
  runtimeClassName: jumpjack
  nodeName: localhost
  hostNetwork: true
  containers: [{name: main, image: IMAGE}]
