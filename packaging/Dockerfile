# The `ebbtide` command alone, for a node-wide store. From the repository's root:
#   docker build -f packaging/Dockerfile -t ebbtide:0.1.0 .
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --locked --release -p ebbtide-cli

# With a shell, so that `kubectl exec` can send the signal that reloads the configuration.
FROM debian:bookworm-slim
COPY --from=build /source/target/release/ebbtide /usr/local/bin/
ENTRYPOINT ["ebbtide"]
