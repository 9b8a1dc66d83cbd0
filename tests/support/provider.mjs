// Runs a real OpenID Connect provider on loopback, which accepts any password.
// A user name lists the user's groups, separated by "+". A name that ends in "+wrong-CLAIM" gets a
// correctly signed ID token with a wrong value of CLAIM; "+wrong-signature" gets a wrong signature.

import { generateKeyPairSync, sign } from "node:crypto";
import { createRequire } from "node:module";

const [packageDirectory, port, callbackUrl] = process.argv.slice(2);
const providerPath = createRequire(`${packageDirectory}/`).resolve("oidc-provider");
const { default: Provider } = await import(providerPath);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    { client_id: "toponode", client_secret: "test-client-secret", redirect_uris: [callbackUrl] },
  ],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  pkce: { required: () => true },
  claims: { openid: ["sub"], profile: ["preferred_username", "groups"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, preferred_username: sub, groups: sub.split("+") }),
  }),
});

provider.use(async (context, next) => {
  await next();
  if (!context.body?.id_token) return;
  const [header, payload, originalSignature] = context.body.id_token.split(".");
  const claims = JSON.parse(Buffer.from(payload, "base64url"));
  const wrongClaim = claims.sub.split("+wrong-")[1];
  if (!wrongClaim) return;
  const alteredClaims = JSON.stringify({ ...claims, [wrongClaim]: "other" });
  const signingInput = `${header}.${Buffer.from(alteredClaims).toString("base64url")}`;
  const validSignature = sign("sha256", Buffer.from(signingInput), privateKey).toString("base64url");
  const signature = wrongClaim === "signature" ? originalSignature : validSignature;
  context.body.id_token = `${signingInput}.${signature}`;
});
provider.listen(port, "127.0.0.1", () => console.log("ready"));
