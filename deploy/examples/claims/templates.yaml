# Made from the chart by `make generate`. Each template keeps each of its requests in one mesh.
# Apply them in a job's namespace, or have the chart make them there with the value dra.templateNamespaces.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-1
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 1
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-2
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 2
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-2x4
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      - name: mesh-1
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
      - requests:
        - mesh-1
        matchAttribute: a5-operator.io/mesh
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-4
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-4x4
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      - name: mesh-1
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      - name: mesh-2
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      - name: mesh-3
        exactly:
          deviceClassName: npu.huawei.com
          count: 4
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
      - requests:
        - mesh-1
        matchAttribute: a5-operator.io/mesh
      - requests:
        - mesh-2
        matchAttribute: a5-operator.io/mesh
      - requests:
        - mesh-3
        matchAttribute: a5-operator.io/mesh
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: npu-8
spec:
  spec:
    devices:
      requests:
      - name: mesh-0
        exactly:
          deviceClassName: npu.huawei.com
          count: 8
      constraints:
      - requests:
        - mesh-0
        matchAttribute: a5-operator.io/mesh
