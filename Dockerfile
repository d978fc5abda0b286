FROM python:3.11-slim AS build
# "[faust]" adds what `warpvane team-totals` needs.
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/warpvane \
 && /opt/warpvane/bin/pip install --no-cache-dir --constraint requirements.lock ".${EXTRAS}" \
 && /opt/warpvane/bin/pip uninstall --yes pip setuptools

FROM python:3.11-slim
# A volume that is mounted on either folder takes its owner.
RUN groupadd --gid 10001 warpvane \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/warpvane --shell /usr/sbin/nologin warpvane \
 && install --directory --owner 10001 --group 10001 /var/lib/warpvane /secrets
COPY --from=build /opt/warpvane /opt/warpvane
ENV PATH=/opt/warpvane/bin:$PATH PYTHONUNBUFFERED=1
# A number, since Kubernetes can't tell that a name isn't root.
USER 10001:10001
WORKDIR /var/lib/warpvane
ENTRYPOINT ["warpvane"]
CMD ["--help"]
