// An audio worklet that brings the microphone to 16 kHz, and posts the model's inputs.
const SAMPLE_RATE = 16000;
const CHUNK_SAMPLES = 512;
const CONTEXT_SAMPLES = 64;

class Chunker extends AudioWorkletProcessor {
  chunk = new Float32Array(CONTEXT_SAMPLES + CHUNK_SAMPLES);
  filled = CONTEXT_SAMPLES;
  sum = 0;
  count = 0;
  phase = 0;

  process([[samples = []]]) {
    // Each new sample is the mean of those it replaces, which is filter enough for speech.
    for (const sample of samples) {
      this.sum += sample;
      this.count += 1;
      for (this.phase += SAMPLE_RATE; this.phase >= sampleRate; this.phase -= sampleRate) {
        this.push(this.count ? this.sum / this.count : sample);
        this.sum = this.count = 0;
      }
    }
    return true;
  }

  push(sample) {
    this.chunk[this.filled++] = sample;
    if (this.filled === this.chunk.length) {
      this.port.postMessage(this.chunk);
      this.chunk.copyWithin(0, CHUNK_SAMPLES);
      this.filled = CONTEXT_SAMPLES;
    }
  }
}

registerProcessor("chunker", Chunker);
