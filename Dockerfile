FROM python:3.11-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/cnpg-nstance \
 && /opt/cnpg-nstance/bin/pip install --no-cache-dir -c constraints.txt . \
 && /opt/cnpg-nstance/bin/pip uninstall --yes pip setuptools

FROM python:3.11-slim
# pip has compiled the packages, but the base image ships its standard library without .pyc files,
# and on a read-only root every start would compile it again.
RUN python -m compileall -q -x '/(site-packages|tests?|lib2to3)/' /usr/local/lib/python3.11
COPY --from=build /opt/cnpg-nstance /opt/cnpg-nstance
ENV PATH=/opt/cnpg-nstance/bin:$PATH PYTHONUNBUFFERED=1
# The CloudNativePG operator's user, so that it can open the sidecar's socket.
USER 10001:10001
ENTRYPOINT ["cnpg-nstance"]
