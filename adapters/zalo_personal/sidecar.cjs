// Exposes zca-js over JSON-RPC 2.0, with one object per line on stdin and stdout.
//   node sidecar.cjs DIRECTORY         serves requests, with the zca-js installed in DIRECTORY
//   node sidecar.cjs DIRECTORY login   saves a QR code to scan, and then the credentials
"use strict";

const { writeFileSync } = require("node:fs");
const { createRequire } = require("node:module");
const { resolve } = require("node:path");
const { createInterface } = require("node:readline");

// Every code except OUTCOME_UNKNOWN proves that nothing was posted.
const METHOD_NOT_FOUND = -32601;
const INVALID_PARAMS = -32602;
const LOGIN_REJECTED = 1;
const NOT_READY = 2;
const OUTCOME_UNKNOWN = 3;
const IMAGE_EXTENSION = /\.(jpe?g|png|webp)$/;
// At login, zca-js throws the same error class for an HTTP error as for a rejection. Only the reason phrase differs.
const OUTAGE = /^Failed to fetch \w+ info: .*(server error|gateway|unavailable|too many requests|time-?out)/i;

const [directory = ".", mode] = process.argv.slice(2);
let zca, api;
let isListening = false;

class RpcError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

function writeFrame(frame) {
  process.stdout.write(JSON.stringify({ jsonrpc: "2.0", ...frame }) + "\n");
}

function loadZca() {
  try {
    zca = createRequire(resolve(directory, "package.json"))("zca-js");
  } catch (error) {
    const message = `cannot load zca-js (${error.code}): run "npm install zca-js" in ${resolve(directory)}`;
    throw new RpcError(NOT_READY, message);
  }
}

function getThreadType({ threadId, group }) {
  if (!api) throw new RpcError(NOT_READY, "not logged in");
  if (typeof threadId !== "string" || !threadId) throw new RpcError(INVALID_PARAMS, "threadId is missing");
  return group ? zca.ThreadType.Group : zca.ThreadType.User;
}

function buildAttachment({ name, content }) {
  // Zalo confirms other uploads over the listener's socket, and opening one would disconnect another process's.
  if (!IMAGE_EXTENSION.test(name) && !isListening) {
    throw new RpcError(INVALID_PARAMS, "only the receiving process can send a file that is not an image");
  }
  const data = Buffer.from(content, "base64");
  return { data, filename: name, metadata: { totalSize: data.length } };
}

const methods = {
  async login(credentials) {
    loadZca();
    try {
      api = await new zca.Zalo({ selfListen: false, checkUpdate: false, logging: false }).login(credentials);
    } catch (error) {
      const isRejected = error instanceof zca.ZaloApiError && !OUTAGE.test(error.message);
      throw new RpcError(isRejected ? LOGIN_REJECTED : NOT_READY, error.message);
    }
    return { id: String(api.getOwnId()) };
  },

  async send(params) {
    const type = getThreadType(params);
    const { text = "", styles, mentions, quote, file } = params;
    // Given both text and a file, zca-js can post two messages.
    if (Boolean(text) === Boolean(file)) throw new RpcError(INVALID_PARAMS, "exactly one of text and file is required");
    const content = file ? { msg: "", attachments: [buildAttachment(file)] } : { msg: text, styles, mentions, quote };
    const sent = await api.sendMessage(content, params.threadId, type);
    const id = (sent.message ?? sent.attachment[0])?.msgId;
    return { id: id == null ? null : String(id) };
  },

  async ping() {
    await api.keepAlive();
    return {};
  },

  async typing(params) {
    const type = getThreadType(params);
    await api.sendTypingEvent(params.threadId, type);
    return {};
  },

  async listen() {
    if (!api) throw new RpcError(NOT_READY, "not logged in");
    if (isListening) return {};
    const { listener } = api;
    listener.removeAllListeners();
    listener.on("message", ({ type, threadId, isSelf, data }) => {
      writeFrame({ method: "message", params: { group: type === zca.ThreadType.Group, threadId, isSelf, data } });
    });
    listener.on("reaction", ({ isGroup, threadId, isSelf, data }) => {
      writeFrame({ method: "message", params: { group: isGroup, threadId, isSelf, data } });
    });
    listener.on("closed", (code) => {
      isListening = false;
      writeFrame({ method: "closed", params: { code } });
    });
    listener.on("error", () => {}); // Without a handler, the process exits. A broken socket also emits "closed".
    listener.start({ retryOnClose: false });
    isListening = true;
    return {};
  },
};

async function handleLine(line) {
  let id = null;
  try {
    const request = JSON.parse(line);
    id = request.id;
    if (!Object.hasOwn(methods, request.method)) throw new RpcError(METHOD_NOT_FOUND, "no such method");
    writeFrame({ id, result: await methods[request.method](request.params) });
  } catch (error) {
    const code = error instanceof RpcError ? error.code : OUTCOME_UNKNOWN;
    writeFrame({ id, error: { code, message: String(error.message) } });
  }
}

function serve() {
  console.log = console.info = console.error;
  const pending = new Set();
  createInterface({ input: process.stdin })
    .on("line", (line) => {
      const request = handleLine(line).finally(() => pending.delete(request));
      pending.add(request);
    })
    .on("close", () => {
      setTimeout(() => process.exit(1), 5000);
      Promise.all(pending).then(() => process.stdout.write("", () => process.exit(0)));
    });
}

async function logInByQr() {
  loadZca();
  const events = zca.LoginQRCallbackEventType;
  await new zca.Zalo({ checkUpdate: false, logging: false }).loginQR({}, async ({ type, data, actions }) => {
    if (type === events.QRCodeGenerated) {
      await actions.saveToFile("zalo-qr.png");
      console.log("Scan zalo-qr.png with the Zalo app.");
    } else if (type === events.GotLoginInfo) {
      writeFileSync("zalo-credentials.json", JSON.stringify(data), { mode: 0o600 });
      console.log("Saved zalo-credentials.json. It gives full access to the account.");
    } else if (type === events.QRCodeExpired || type === events.QRCodeDeclined) {
      exitWithError(new Error("The code expired or was declined."));
    }
  });
}

function exitWithError(error) {
  console.error(error.message);
  process.exit(1);
}

if (mode === "login") logInByQr().catch(exitWithError);
else serve();
