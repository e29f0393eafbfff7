# The router and the bridge. In a checkout: docker build -f deploy/Dockerfile -t warmroute:0.2.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY messages messages
COPY actors actors
COPY router router
RUN python -m venv /opt/warmroute \
    && /opt/warmroute/bin/pip install --no-cache-dir --constraint constraints.txt '.[grpc,otel]'

FROM python:3.12-slim
COPY --from=build /opt/warmroute /opt/warmroute
RUN useradd --uid 10001 --user-group --no-create-home warmroute \
    && install -d -o warmroute -g warmroute /var/lib/warmroute /var/cache/warmroute
ENV PATH=/opt/warmroute/bin:$PATH \
    STATE_DIRECTORY=/var/lib/warmroute \
    HF_HOME=/var/cache/warmroute
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 30000 30001 5600
ENTRYPOINT ["warmroute"]
CMD ["serve", "--config", "/etc/warmroute/warmroute.toml"]
