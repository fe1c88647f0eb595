// Streams the microphone to the model `vad` over a WebSocket, and marks where the speech is.
const CHUNK_S = 0.032;
// Speech starts above one probability and ends below a lower one, so that it does not flicker.
const SPEECH_ABOVE = 0.5;
const SILENCE_BELOW = 0.35;
const SHORTEST_S = 0.25; // Of a pause, and of speech.
const MAX_UNSENT_BYTES = 1 << 20;
const BAR_PIXELS = 4;

const [form, button, status, canvas, list] = ["form", "button", "[role=status]", "canvas", "ol"].map(
  (selector) => document.querySelector(selector),
);
let stopListening = null;

form.stream.value = new URLSearchParams(location.search).get("stream") ?? form.stream.value;
form.onsubmit = async (event) => {
  event.preventDefault();
  if (stopListening) return stopListening("Not listening");
  button.disabled = true;
  try {
    await listen();
  } catch (error) {
    stopListening(`Cannot listen: ${error.message}`);
  }
  button.disabled = false;
};

async function listen() {
  const audio = new AudioContext();
  let microphone, socket;
  stopListening = (reason) => {
    if (socket) socket.onclose = socket.onmessage = null;
    socket?.close(); // This ends the sequence, and frees its state.
    microphone?.getTracks().forEach((track) => track.stop());
    audio.close();
    [stopListening, button.textContent, status.textContent] = [null, "Listen", reason];
  };
  microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  await audio.audioWorklet.addModule("chunker.js");
  const chunker = new AudioWorkletNode(audio, "chunker", {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
  });

  // A page cannot set a WebSocket's headers, so the key goes as a subprotocol.
  const key = encodeURIComponent(form.key.value).replaceAll("(", "%28").replaceAll(")", "%29");
  socket = new WebSocket(form.stream.value, key ? [`bearer.${key}`] : []);
  const mark = speechMarker();
  socket.onopen = () => audio.createMediaStreamSource(microphone).connect(chunker);
  socket.onclose = ({ reason }) =>
    stopListening(reason || "No connection. Check the address, the key and --allowed-origin.");
  socket.onmessage = ({ data }) => {
    const { error, outputs } = JSON.parse(data);
    if (error) stopListening(error);
    else mark(outputs[0].data[0]);
  };
  chunker.port.onmessage = ({ data: chunk }) => {
    if (socket.readyState !== WebSocket.OPEN) return;
    if (socket.bufferedAmount > MAX_UNSENT_BYTES) stopListening("The server is not keeping up.");
    else socket.send(request(chunk));
  };
  list.replaceChildren();
  [button.textContent, status.textContent] = ["Stop", "Connecting"];
}

/** A binary message: the length of the JSON, the JSON, and the samples. */
function request(chunk) {
  const parameters = { binary_data_size: chunk.byteLength };
  const inputs = [{ name: "input", datatype: "FP32", shape: [1, chunk.length], parameters }];
  const json = new TextEncoder().encode(JSON.stringify({ inputs }));
  const message = new Uint8Array(4 + json.length + chunk.byteLength);
  new DataView(message.buffer).setUint32(0, json.length, true);
  message.set(json, 4);
  message.set(new Uint8Array(chunk.buffer), 4 + json.length);
  return message;
}

/** Returns a function that takes each chunk's probability in turn. */
function speechMarker() {
  let nowS = 0;
  let speech = null;
  return (probability) => {
    nowS += CHUNK_S;
    if (probability >= (speech ? SILENCE_BELOW : SPEECH_ABOVE)) {
      speech ??= { startS: nowS - CHUNK_S };
      speech.endS = nowS;
      if (nowS - speech.startS >= SHORTEST_S) {
        speech.item ??= list.appendChild(document.createElement("li"));
        speech.item.textContent = `Speech from ${speech.startS.toFixed(2)} s to ${nowS.toFixed(2)} s`;
      }
    } else if (speech && nowS - speech.endS >= SHORTEST_S) {
      speech = null;
    }
    const state = speech ? "Speech" : "Silence";
    if (status.textContent !== state) status.textContent = state;
    draw(probability, speech !== null);
  };
}

function draw(probability, isSpeech) {
  const pen = canvas.getContext("2d");
  pen.globalCompositeOperation = "copy";
  pen.drawImage(canvas, -BAR_PIXELS, 0);
  pen.globalCompositeOperation = "source-over";
  pen.fillStyle = isSpeech ? "#1a9e5c" : "#888";
  const height = Math.max(2, probability * canvas.height);
  pen.fillRect(canvas.width - BAR_PIXELS, canvas.height - height, BAR_PIXELS, height);
}
