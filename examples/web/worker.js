// Trains off the page's thread, and posts its progress and then the model.

import { WASM, download, start } from "./module.js";

try {
  const call = await start(WASM, (progress, accuracy) => postMessage({ progress, accuracy }));
  const digits = await download(new URL("../data/digits.safetensors", import.meta.url));
  postMessage({ model: call("train", digits, 0) });
} catch (error) {
  postMessage({ error: error.message });
}
