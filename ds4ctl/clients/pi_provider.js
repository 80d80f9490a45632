// An extension for pi, which adds this node as a provider for one run.
// pi reads providers and timeouts only from the user's own files, which ds4ctl does not edit.

import { openAICompletionsApi } from "@earendil-works/pi-ai/compat";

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

export default function (pi) {
  const { model, timeoutMs, ...provider } = JSON.parse(process.env.DS4CTL_PI_PROVIDER);
  const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
  const patience = { timeoutMs, fetch: patientFetch(timeoutMs) };
  pi.registerProvider("ds4ctl", {
    ...provider,
    models: [{ name: model.id, input: ["text"], cost, ...model }],
    streamSimple: (chosen, context, options) =>
      openAICompletionsApi().streamSimple(chosen, context, { ...options, ...patience }),
  });
}
