FROM python:3.13-slim

RUN --mount=type=bind,target=/source pip install --no-cache-dir --constraint /source/requirements/dev.txt '/source[all]'
RUN XDG_CACHE_HOME=/opt coretally broker --fetch && chmod -R a+rX /opt/coretally

# A new volume takes the owner of the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home coretally && install --directory --owner coretally --mode 700 \
    /state /login /logins/intake /logins/stream /logins/sink-store /logins/sink-bigquery /logins/sink-gratia \
    /logins/sink-registry /logins/web /logins/demo-north /logins/demo-river
USER 10001

ENV CORETALLY_STATE_DIR=/state CORETALLY_BROKER__JARS_DIR=/opt/coretally/jars
ENTRYPOINT ["coretally"]
