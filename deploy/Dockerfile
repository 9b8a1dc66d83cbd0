# The Toponode image for CPU inference. Build it in the source directory:
#   docker build -f deploy/Dockerfile -t toponode .

FROM python:3.14-slim-bookworm AS build
# highdicom's dependency pyjpegls has no wheel for Python 3.14. Only this stage has the compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /src
RUN python -m venv /opt/toponode \
    && /opt/toponode/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[postgres]"

FROM python:3.14-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /var/lib/toponode --shell /usr/sbin/nologin toponode \
    && install -d -o toponode -g toponode -m 0700 /var/lib/toponode \
    && install -d /etc/toponode
COPY --from=build /opt/toponode /opt/toponode
# Fails the build if this stage lacks a shared library that pyjpegls needs, such as libstdc++.
RUN /opt/toponode/bin/python -B -c "import jpeg_ls"
ENV PATH=/opt/toponode/bin:$PATH
USER 10001:10001
# Mount toponode.toml in this directory, so that commands find it without --config.
# In that file, set data_dir = "/var/lib/toponode".
WORKDIR /etc/toponode
VOLUME /var/lib/toponode
EXPOSE 11112 8080
HEALTHCHECK --interval=60s --timeout=30s --start-period=60s CMD ["toponode", "status"]
ENTRYPOINT ["toponode"]
CMD ["serve"]
