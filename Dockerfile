# This image has the same files as the one that `cargo xtask dist` makes without Docker.
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
ARG TARGETARCH
# Docker calls 32-bit ARM "arm", and names the variant separately.
RUN arch=$(echo "$TARGETARCH" | sed 's/^arm$/armv7/') && \
    cargo xtask dist --arch "$arch" && \
    mv "target/image/$arch" /image

FROM scratch
COPY --from=build /image/ /
ENV PATH=/usr/local/bin
ENTRYPOINT ["nearside"]
CMD ["run"]
