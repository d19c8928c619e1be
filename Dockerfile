# Builds from a checkout, with PyPI, or from the directory that `make dist` writes, with no network.
# The base needs Python 3.11+, libstdc++ and glibc 2.38+, against which the Ascend driver is built.
# For x86 and Kunpeng hosts at once: docker buildx build --platform linux/amd64,linux/arm64 .
ARG BASE_IMAGE=python:3.11-slim-trixie

# Only this stage may need a Debian mirror. An offline site builds it outside, with --target base, as its BASE_IMAGE.
FROM ${BASE_IMAGE} AS base
RUN getconf GNU_LIBC_VERSION | awk -F'[ .]' '$2 * 1000 + $3 >= 2038 { found = 1 } END { exit !found }' \
    || { echo "BASE_IMAGE needs awk and glibc 2.38 or newer, or the Ascend driver will not load" >&2; exit 1; }
# Before a hot reset, libdcmi.so runs ps and awk.
ARG HOT_RESET=true
RUN [ "$HOT_RESET" = false ] || command -v ps \
    || { apt-get update && apt-get install --yes --no-install-recommends procps; } \
    || { echo "BASE_IMAGE has no ps, which the driver needs for a hot reset, and procps cannot be installed." \
        "Either build this Dockerfile with --target base where a Debian mirror is reachable, and use the result as" \
        "BASE_IMAGE, or pass --build-arg HOT_RESET=false and leave health.hotReset off." >&2; exit 1; }

FROM base AS build
COPY . /src
WORKDIR /src
RUN python3 -m venv /opt/a5-operator
# Wheels only, so that no architecture needs a compiler. Given as a variable, the pins reach the build backend too.
RUN install="/opt/a5-operator/bin/pip install --no-cache-dir --no-compile --only-binary :all:"; \
    if [ -f pyproject.toml ]; then \
        PIP_CONSTRAINT=/src/constraints.txt $install /src; \
    elif sha256sum --check --quiet SHA256SUMS; then \
        $install --no-index --find-links wheels a5_operator-*.whl \
        || { echo "The directory wheels must cover BASE_IMAGE's $(python3 --version) on $(uname -m)." \
            "Name that minor version in PYTHONS when you run make dist." >&2; exit 1; }; \
    else \
        echo "The build context is not a complete copy of what make dist wrote. Copy it again." >&2; exit 1; \
    fi
# The client's typed API is never imported, since we work on raw JSON, and zstandard's second backend is for PyPy.
RUN cd /opt/a5-operator \
    && bin/pip uninstall --yes pip setuptools \
    && cd lib/python3*/site-packages \
    && find kubernetes/client kubernetes/aio/client \( -name '*_api.py' -o -path '*/models/v[0-9]*' \) -delete \
    && rm zstandard/_cffi.*.so

FROM base AS runtime
COPY --from=build /opt/a5-operator /opt/a5-operator
# The root is read-only, so what is not compiled here is compiled at every start. That includes the standard library.
RUN stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') \
    && for unused in ensurepip idlelib lib2to3 pydoc_data site-packages test tkinter turtledemo; do \
        rm -rf "$stdlib/$unused"; \
    done \
    && rm -rf /usr/local/bin/pip* /usr/share/python-wheels /var/cache/* /var/lib/apt/lists/* \
    && python3 -m compileall -q -f -j 0 --invalidation-mode checked-hash "$stdlib" /opt/a5-operator/lib \
    && /opt/a5-operator/bin/python -B -c 'import a5_operator.agent.main, a5_operator.controller.main'
# libdcmi.so looks for its own files at the host's paths. The chart mounts the host at /host.
RUN ln -s /host/usr/local/Ascend /usr/local/Ascend && ln -s /host/etc/ascend_install.info /etc/ascend_install.info

# One layer, because files deleted above would still weigh on the base image's.
FROM scratch
COPY --from=runtime / /
# Without USER, kopf looks our id up in /etc/passwd, and the operator dies at start.
ENV PATH=/opt/a5-operator/bin:/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8 USER=a5-operator
USER 65532:65532
ENTRYPOINT ["a5ctl"]
