# A research archive on one machine: Orthanc, the node, the OHIF viewer and an HTTPS proxy.
# See docs/deploy.md.

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]

services:
  toponode:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    init: true
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 2m
    ulimits:
      core: 0
    tmpfs: [/tmp]
    volumes:
      - ./toponode.toml:/etc/toponode/toponode.toml:ro
      - toponode:/var/lib/toponode

  orthanc:
    <<: *service
    image: orthancteam/orthanc:26.4.2
    environment:
      DICOM_WEB_PLUGIN_ENABLED: "true"
      ORTHANC__REGISTERED_USERS: '{"admin": "${ORTHANC_PASSWORD:?Set it in .env, beside compose.yaml}"}'
    ports: ["127.0.0.1:4242:4242"]
    volumes:
      - ./orthanc.json:/etc/orthanc/orthanc.json:ro
      - ../orthanc/toponode.lua:/etc/orthanc/toponode.lua:ro
      - orthanc:/var/lib/orthanc/db
    networks:
      default:
        ipv4_address: 172.29.83.10 # Must match the sender's host in toponode.toml.

  viewer:
    <<: *service
    image: ohif/app:v3.13.10

  proxy:
    <<: *service
    image: caddy:2.10-alpine
    ports: ["127.0.0.1:3000:3000", "127.0.0.1:8042:8042", "127.0.0.1:8443:8443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - ./app-config.js:/srv/app-config.js:ro
      - proxy:/data
    networks:
      default:
        ipv4_address: 172.29.83.11 # Must match console.proxy in toponode.toml.

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.83.0/24
          ip_range: 172.29.83.128/25 # Keeps dynamic addresses apart from the fixed ones.

volumes:
  orthanc:
  proxy:
  toponode:
