# This image has the same files as the one that `cargo xtask dist` makes without Docker.
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
ARG TARGETARCH
RUN cargo xtask dist --arch "$TARGETARCH"

FROM scratch
ARG TARGETARCH
COPY --from=build /src/target/image/$TARGETARCH/ /
ENV PATH=/usr/local/bin
ENTRYPOINT ["nearside"]
CMD ["run"]
