// A fake zca-js. It records each call in calls.jsonl, and emits the events in events.json to a listener.
const { EventEmitter } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");

class ZaloApiError extends Error {}
const recordCall = (...call) => fs.appendFileSync(path.join(__dirname, "calls.jsonl"), JSON.stringify(call) + "\n");

class Zalo {
  constructor(options) {
    this.options = options;
  }

  async login({ imei, cookie, userAgent }) {
    if (!imei || !cookie || !userAgent) throw new ZaloApiError("Missing required params");
    if (fs.existsSync(path.join(__dirname, "expired"))) throw new ZaloApiError(`refused ${cookie[0].value}`);
    if (fs.existsSync(path.join(__dirname, "down"))) throw new ZaloApiError("Failed to fetch login info: Bad Gateway");
    if (this.options.checkUpdate !== false) throw new Error("asked the registry for updates");
    console.log("a banner");
    const listener = new EventEmitter();
    listener.start = (options) => {
      recordCall("start", options);
      setImmediate(() => require("./events.json").forEach((event) => listener.emit(...event)));
    };
    return {
      listener,
      keepAlive: async () => {
        if (fs.existsSync(path.join(__dirname, "expired"))) throw new ZaloApiError("no session");
      },
      getOwnId: () => "100",
      sendTypingEvent: async (...args) => recordCall("typing", ...args),
      async sendMessage(content, threadId, type) {
        recordCall("send", content, threadId, type);
        if (content.msg === "boom") throw new ZaloApiError("unknown error");
        return content.attachments ? { message: null, attachment: [{ msgId: 8 }] } : { message: { msgId: 7 }, attachment: [] };
      },
    };
  }

  async loginQR(options, callback) {
    callback({ type: 0, actions: { saveToFile: async (file) => fs.writeFileSync(file, "code") } });
    callback({ type: 4, data: { imei: "new-imei", userAgent: "browser", cookie: [{ value: "new-cookie" }] } });
  }
}

const LoginQRCallbackEventType = { QRCodeGenerated: 0, QRCodeExpired: 1, QRCodeDeclined: 3, GotLoginInfo: 4 };
module.exports = { Zalo, ZaloApiError, LoginQRCallbackEventType, ThreadType: { User: 0, Group: 1 } };
