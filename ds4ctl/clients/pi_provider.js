// An extension for pi, which adds this node as a provider for one run.
// pi reads providers, timeouts and its reserves only from the user's own files, which ds4ctl does not edit.

import { openAICompletionsApi } from "@earendil-works/pi-ai/compat";
import { SettingsManager } from "@earendil-works/pi-coding-agent";

// Node's fetch has timeouts of its own, which a request can change only through its dispatcher.
function patientFetch(timeoutMs) {
  const limits = { headersTimeout: timeoutMs, bodyTimeout: timeoutMs };
  return (url, init) => {
    const shared =
      globalThis[Symbol.for("undici.globalDispatcher.2")] ?? globalThis[Symbol.for("undici.globalDispatcher.1")];
    const dispatcher = shared?.compose((send) => (request, handler) => send({ ...request, ...limits }, handler));
    return fetch(url, { ...init, dispatcher });
  };
}

// pi's reserves are fixed sizes. In a small context it would compact at every turn, and find nothing to drop.
function limitReserves() {
  const usual = SettingsManager.prototype.getCompactionSettings;
  SettingsManager.prototype.getCompactionSettings = function (model) {
    const settings = usual.call(this, model);
    const most = model?.provider === "ds4ctl" ? Math.floor(model.contextWindow / 4) : Infinity;
    return {
      ...settings,
      reserveTokens: Math.min(settings.reserveTokens, most),
      keepRecentTokens: Math.min(settings.keepRecentTokens, most),
    };
  };
}

export default function (pi) {
  const { model, timeoutMs, ...provider } = JSON.parse(process.env.DS4CTL_PI_PROVIDER);
  const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
  const patience = { timeoutMs, fetch: patientFetch(timeoutMs) };
  limitReserves();
  pi.registerProvider("ds4ctl", {
    ...provider,
    models: [{ name: model.id, input: ["text"], cost, ...model }],
    // Given a context, pi shortens each reply by a margin of 4,096 tokens. The server knows the exact room.
    streamSimple: (chosen, context, options) =>
      openAICompletionsApi().streamSimple({ ...chosen, contextWindow: 0 }, context, { ...options, ...patience }),
  });
}
