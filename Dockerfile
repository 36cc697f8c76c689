# docker build -t latens .
# docker run --gpus all --ipc host -p 8000:8000 -v models:/cache -e LATENS_API_KEY latens serve MODEL --host 0.0.0.0
#
# For CPUs alone: --build-arg BUILD_IMAGE=debian:12 --build-arg RUN_IMAGE=debian:12-slim
ARG BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
# This one brings cuBLASLt and NCCL.
ARG RUN_IMAGE=nvidia/cuda:13.0.1-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends make
COPY . /src
WORKDIR /src
RUN make package

FROM ${RUN_IMAGE}
COPY --from=build /src/build/dist/*.deb /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends /tmp/*.deb openmpi-bin libzmq5 \
    && rm -r /tmp/*.deb /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /cache latens
USER 10001
ENV HF_HOME=/cache
EXPOSE 8000
ENTRYPOINT ["latens"]
CMD ["--help"]
