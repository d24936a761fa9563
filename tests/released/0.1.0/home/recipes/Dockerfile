FROM nvcr.io/fixture/released:1 AS maker
ARG LEVEL=1
RUN echo "it's $LEVEL" > /é
COPY nothing* /
FROM maker
SHELL ["/bin/bash", "-c"]
ENV A=b
LABEL version=1
WORKDIR /app
COPY --chmod=755 local .
COPY --from=maker /é /b
EXPOSE 80
RUN ["true"]
CMD echo
