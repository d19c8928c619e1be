# Any glibc image with Python 3.11 or newer will do. The Ascend driver's libraries do not load on musl.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY charts charts
COPY operator operator
RUN python3 -m venv /opt/a5-operator && /opt/a5-operator/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${BASE_IMAGE}
COPY --from=build /opt/a5-operator /opt/a5-operator
# libdcmi.so looks for its own files at the host's paths. The chart mounts the host at /host.
RUN ln -s /host/usr/local/Ascend /usr/local/Ascend && ln -s /host/etc/ascend_install.info /etc/ascend_install.info
ENV PATH=/opt/a5-operator/bin:$PATH
USER 65532
ENTRYPOINT ["a5ctl"]
